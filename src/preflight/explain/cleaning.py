"""Undoing what terminals, web pages and log collectors do to a line."""

import html
import re

_MARKUP = re.compile(
    r"(?:\x1b|\\u001b|\\x1b|\\033|#033|\^\[|\ufffd)\[[0-9;?]{0,20}[A-Za-z]|\[[0-9;]{1,8}m(?![a-z/\]])"
    r"|</?(?:span|code|pre|div|p|br|b|td|tr|li)\b[^<>]{0,300}>|\x00"
)
_AUTOLINK = re.compile(r"\[([\w.:/-]{1,100})\]\(https?://[^\s()]{1,200}\)")  # editors take addresses for links
_ENTITY = re.compile(r"&(?:lt|gt|amp|quot|nbsp|apos|#\d{1,6}|#x[0-9a-fA-F]{1,5});")
_NEW_RECORD = re.compile(
    r"\s\s|[\[*#>]|\(.{0,60}pid=|==|--|\S{1,100}:\d{1,8}:\d|\w{1,60}(?:Error|Exception)|[\w.-]{1,60}: |Trace"
)
_NARROWEST_TERMINAL = 60


def clean(raw: bytes) -> str:
    text = _MARKUP.sub("", raw.decode(errors="replace")).rstrip("\r")
    text = _AUTOLINK.sub(r"\1", text).replace("\\_", "_")
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    return text.replace("\\u003c", "<").replace("\\u003e", ">").replace("\xa0", " ").replace("\t", " ")


def continuation(line: str, following: list[bytes]) -> str:
    """The rest of a line that a terminal wrapped, if the lines after it look like that."""
    rest = ""
    for raw in following:
        if len(line) < _NARROWEST_TERMINAL:
            break
        line = clean(raw[:1000])
        if _NEW_RECORD.match(line):
            break
        rest += line
    return rest
