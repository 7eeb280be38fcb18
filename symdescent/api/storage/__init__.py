"""Results as records: the stated problem and its numbers, under names that no refactoring changes.

A record is a tree of dicts, lists, scalars and arrays. `records` converts to and from it, `archive` writes
it to a file, and a pickle holds it as it is. `migration` builds one from a pickle of version 0.1.0.
Every string that names a type or a field is part of the file format: change none without a new version.
"""
