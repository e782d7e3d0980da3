"""Users' values on their way to the database and back.

`prepare` checks a value once, as it comes in, and turns it into its stored form: plain JSON data, with a
type tag for whatever JSON lacks. The engine moves that form around untouched; `revive` makes a handler's
own copy.
"""

from .classes import descendants, qualified_name
from .display import describe, displayable, parse_typed
from .equality import equal
from .reading import MISSING, Unreadable, at_path, comparable, preview, restore, revive
from .tags import entries_of, flattened, flattened_text, items_of, stored_dict
from .text import Json, combined, digest, dumps, dumps_within, loads, patch, patched
from .writing import is_control_key, prepare, prepare_entries, prepare_payload

__all__ = [
    "MISSING",
    "Json",
    "Unreadable",
    "at_path",
    "combined",
    "comparable",
    "descendants",
    "describe",
    "digest",
    "displayable",
    "dumps",
    "dumps_within",
    "entries_of",
    "equal",
    "flattened",
    "flattened_text",
    "is_control_key",
    "items_of",
    "loads",
    "parse_typed",
    "patch",
    "patched",
    "prepare",
    "prepare_entries",
    "prepare_payload",
    "preview",
    "qualified_name",
    "restore",
    "revive",
    "stored_dict",
]
