"""Reads the body of an HTML form with files, as `curl -F` and browsers send it."""

import sys
from dataclasses import dataclass, field
from typing import Any

from python_multipart import create_form_parser
from python_multipart.exceptions import FormParserError

from shoal_cluster.core.errors import InvalidRequest

MULTIPART = b"multipart/form-data"
_MAX_PARTS = 1024
_MAX_FIELD_BYTES = 2**16


@dataclass
class UploadedForm:
    """Its files in their order, whatever their names, and its other fields."""

    files: list[bytes] = field(default_factory=list)
    fields: dict[str, str] = field(default_factory=dict)


def read_form(body: bytes, content_type: bytes) -> UploadedForm:
    form, parts, ended = UploadedForm(), [], []

    def take(part: Any) -> None:
        parts.append(part)
        if len(parts) > _MAX_PARTS:
            raise InvalidRequest(f"the form has more than {_MAX_PARTS} parts; send fewer")

    if not content_type.lower().startswith(MULTIPART):
        raise InvalidRequest(f"the body must be a form of the type {MULTIPART.decode()}, as curl -F sends it")
    try:
        parser = create_form_parser({"Content-Type": content_type}, take, take, {"MAX_MEMORY_FILE_SIZE": sys.maxsize})
        parser.on_end = lambda: ended.append(True)
        parser.write(body)
        for part in parts:
            if hasattr(part, "file_object"):
                form.files.append(part.file_object.getvalue())
            elif len(value := part.value or b"") > _MAX_FIELD_BYTES:
                raise InvalidRequest(f"a field of the form has over {_MAX_FIELD_BYTES} bytes; send it as a file")
            elif form.fields.setdefault(name := (part.field_name or b"").decode(), value.decode()) != value.decode():
                raise InvalidRequest(f"the form has several values for {name[:40]!r}; send one")
    except (FormParserError, UnicodeError) as error:
        raise InvalidRequest(f"the form cannot be read: {error!s:.200}") from None
    if not ended:
        raise InvalidRequest("the form is cut short, or has another boundary than its Content-Type names")
    return form
