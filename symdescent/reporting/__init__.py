"""One document model, with text, HTML and LaTeX renderers."""
