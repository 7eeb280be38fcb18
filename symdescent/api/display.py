"""The base class of everything that displays itself as a document."""

lazy from symdescent.printing.document import Document
lazy from symdescent.printing.text_document import render_text
lazy from symdescent.reporting.html_document import render_fragment


class Displayable:
    """A subclass defines `_build_document`, from which its text and its notebook HTML are rendered."""

    def _build_document(self) -> Document:
        raise NotImplementedError

    def __repr__(self) -> str:
        return render_text(self._build_document())

    def _repr_html_(self) -> str:
        return render_fragment(self._build_document())
