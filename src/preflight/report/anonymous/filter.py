"""Finding names, addresses, paths and ids in a text, and putting others in their place."""

import ipaddress
import re
from collections.abc import Callable, Iterable

from preflight.job.hosts import Host, fold, parse_hosts
from preflight.job.inputs import UsageError
from preflight.report.anonymous.numbers import Addresses, HexIds
from preflight.report.anonymous.words import LETTERS, Words, words_of

_HEX = "[0-9a-fA-F]"
_FOUR = r"\d{1,3}(?:\.\d{1,3}){3}"
_GROUPS = f"{_HEX}{{1,4}}(?::{_HEX}{{1,4}})*"
_LENGTH = r"(?:/\d{1,3}\b)?"
_IPV4 = rf"(?<!\d)(?<!\d\.){_FOUR}(?!\.?\d){_LENGTH}"
_SIX = rf"(?i:::ffff:){_FOUR}|(?:{_HEX}{{1,4}}:){{7}}{_HEX}{{1,4}}|(?:{_GROUPS})?::(?:{_GROUPS})?"
_IPV6 = rf"(?<!\w)(?:{_SIX})(?!\w){_LENGTH}"
_MAC = rf"(?<!{_HEX})(?<!\b{_HEX}{{4}}:){_HEX}{{2}}(?:[:-]{_HEX}{{2}}){{5,}}(?!\w)"
_UUID = rf"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}|(?:(?<=GPU-)|(?<=MIG-)){_HEX}+(?:-{_HEX}+)*(?![\w])"
_GUID = rf"(?<!\w){_HEX}{{4}}(?::{_HEX}{{4}}){{3}}(?!\w)|(?!\d{{12}}(?!{_HEX})){_HEX}{{12,}}"  # 12 digits count bytes
_SERIAL = r"(?i:\b(?:serial(?:[ _]?(?:number|no))?|S/N)\W{1,40}|\bSHA256:)(?P<it>(?=[\w+/-]*\d)[\w+/-]{6,})"
_PATH = r"(?:(?<![\w/.~\])])(?!//)(?:~[\w.-]*|\.\.?)?|(?<=file://))(?:/+[\w.+@%~\\$-]*[\w+])+"
_URL = r"(?<=://)[^\s/'\"]+(?:/[^\s'\"]*)?"
_RANGE = r"(?<![\w.-])[\w.-]+(?:\[\d[\d,-]*\][\w.-]*)+(?<!\.)"
_NAME = r"[A-Za-z0-9](?:[\w.-]*\w)?"
_LOGIN = rf"(?<![\w.@-])\w[\w.@-]*@(?![A-Z]+_){_NAME}"
_ENDINGS = "com|org|net|edu|gov|mil|int|info|cloud|dev|local|localdomain|internal|lan|corp|cluster|svc|[a-z]{2}"
_DOMAIN = rf"(?<![\w.-])(?:[\w-]+\.)+(?!(?:py|so|sh|cc|cu|pt|md|ko|gz|xz|db)\b)(?:{_ENDINGS})(?![\w(-]|\.\w)"
# Only a host stands in these places: first in a line of NCCL's, in some variables, and in a cloud's ip-10-0-0-1.
_PLACED = rf"(?<![\w.-]){_NAME}(?=:\d+:\d+ \[\d+\] )|(?:_ADDR|COMM_ID|HOSTID)=(?P<it>{_NAME})|\bip(?:-\d{{1,3}}){{4}}\b"

_NO_MACHINE = re.compile(r"localhost|rank\d+|\d+")
_SYSTEM_TREE = re.compile(r"^/(proc|sys|dev(?!/(shm|mapper|disk)/))/.*|(?<=-packages/)(torch|nvidia|triton)/.*")
_SYSTEM_NAME = re.compile(
    r"|\.\.?|~|usr|local|s?bin|lib(64)?|etc|opt|var|run|tmp|home|mnt|dev|shm|proc|sys|hosts|\.?[nr]ccl\.conf|\.ssh|\.cache"
    r"|(site|dist)-packages|python[\d.]*|cuda[\d.-]*|\w+-linux-gnu|lib([nr]ccl|cud|nv|torch|c10|ibverbs|fabric)[\w-]*\.so[\d.]*"
    rf"|(pci)?{_HEX}{{4,8}}:{_HEX}{{2}}(:{_HEX}{{2}}\.\d)?"
)
_EXTENSION = re.compile(r"\.(py|sh|so|conf|toml|json|ya?ml|xml|env|log|txt)$")

_Replace = Callable[[str], str | None]  # None leaves the text to later passes
_Pass = tuple[re.Pattern[str], _Replace]


class Filter:
    def __init__(
        self, *, hosts: list[str], users: list[str], chosen: list[str], products: list[str], devices: list[str],
        site_checks: list[str],
    ) -> None:  # fmt: skip
        given = [host for text in hosts for host in _parsed(text)]
        names = [host.name for host in given if not _is_address(host.name)]
        users = [*users, *(host.user for host in given if host.user)]
        self._words = Words(words_of(products) | (words_of(site_checks) - words_of([*names, *users])))
        self._hardware = {*devices, *" ".join(products).lower().split()}
        self._addresses, self._ids = Addresses(), HexIds()
        self._labels = {host.label for host in given}
        self._users: dict[str, str] = {}
        self._switches: dict[str, str] = {}
        self._serials: dict[str, str] = {}
        self._domains: dict[str, str] = {}
        self._known: dict[str, str] = {}  # what is replaced wherever it stands
        # Numbered in order, so that they sort and fold as they did.
        machines = sorted({name.partition(".")[0] for name in names})
        self._width = len(str(len(machines)))
        self._machines: dict[str, str] = {}
        for name in (*machines, *names):
            self._host(name)
        for name in users:
            self.user(name)
        for text in chosen:
            self._words.keep_secret(text)
        self.settle()

    def settle(self) -> None:
        """From now on, look for all that has been met so far."""
        known = dict(self._known)
        paths = [name for name in known if "/" in name]
        plain = [name for name in self._machines if name not in known]
        passes: list[tuple[str, _Replace]] = [
            (rf"(?<![\w/.~-]){_any_of(paths)}(?:/[\w.+@%~-]*[\w+])*(?![\w-])", self.path),
            (_URL, self._url),
            (_SERIAL, self.serial),
            (_PATH, self.path),
            (_RANGE, self._range),
            (_LOGIN, self.hosts),
            (_MAC, self._ids.spelled),
            (_IPV6, self._addresses.spelled),
            (_IPV4, self._addresses.spelled),
            (_DOMAIN, lambda name: None if name in known or self._words.are_ordinary(name) else self._host(name)),
            (rf"(?<![A-Za-z0-9]){_any_of(known)}(?![A-Za-z0-9])", known.__getitem__),
            (rf"{_PLACED}|(?<![\w.-]){_any_of(plain)}(?=:\d\d)", self._host),
            (f"{_UUID}|{_GUID}", self._ids.spelled),
            (LETTERS.pattern, self._words.filtered),
        ]
        self._passes: list[_Pass] = [(re.compile(pattern), replace) for pattern, replace in passes]

    def text(self, text: str) -> str:
        return _passed(text, self._passes)

    def is_host(self, text: str) -> bool:
        return text in self._labels

    def hosts(self, text: str) -> str:
        """One such as user@host:22, or a range or list of them."""
        if not (hosts := _parsed(text)):
            return _passed(text, [each for each in self._passes if each[1] != self.hosts])
        labels = []
        for host in hosts:
            place = host.label.rpartition("@")[2].replace(host.name, self._host(host.name), 1)
            labels.append(f"{self.user(host.user)}@{place}" if host.user else place)
        return fold(labels)

    def user(self, name: str) -> str:
        return self._learnt(name, self._users.setdefault(name, f"user{len(self._users) + 1}"))

    def switch(self, name: str) -> str:
        return self._learnt(name, self._switches.setdefault(name, f"switch{len(self._switches) + 1:03}"))

    def serial(self, text: str) -> str:
        other = self._serials.setdefault(text, f"id{len(self._serials) + 1}")
        if len(text) > 5 and not text.isalpha() and text not in self._machines and text not in self._labels:
            self._known.setdefault(text, other)
        return other

    def path(self, path: str) -> str:
        """Of the same length and depth, with only the names that every system has."""
        tree = _SYSTEM_TREE.search(path)
        own, rest = (path[: tree.start()], tree[0]) if tree else (path, "")
        result = "/".join(map(self._file, own.split("/")))
        result += _passed(rest, [each for each in self._passes if each[1] != self.path])
        if result != path and ("/" in path or not self._words.are_ordinary(path)):
            self._known.setdefault(path, result)
        return result

    def _file(self, name: str) -> str:
        if _SYSTEM_NAME.fullmatch(name):
            return name
        self._words.keep_secret(name)
        stem = _EXTENSION.sub("", name)
        return (stem and self._words.mask(stem)) + name[len(stem) :]

    def _host(self, name: str) -> str:
        if _is_address(name):
            address, percent, scope = name.partition("%")
            return f"{self._addresses.spelled(address)}{percent}{scope}"
        machine, _, domain = name.partition(".")
        if not _NO_MACHINE.fullmatch(machine):
            number = len(self._machines) + 1
            machine = self._learnt(machine, self._machines.setdefault(machine, f"host{number:0{self._width}}"))
        if not domain:
            return machine
        other = self._domains.setdefault(domain, f"domain{len(self._domains) + 1}.example")
        self._words.keep_secret(domain)
        if "." in domain:
            self._known.setdefault(domain, other)
        return self._known.setdefault(name, f"{machine}.{other}")

    def _learnt(self, name: str, other: str) -> str:
        """A name such as gpu, root or eth0 means something else in most texts, so it isn't looked for there."""
        self._words.keep_secret(name)
        is_word = self._words.are_ordinary(name) and name.isalpha()
        if not (is_word or name.isdecimal() or name.lower() in self._hardware):
            self._known.setdefault(name, other)
        return other

    def _range(self, text: str) -> str | None:
        hosts = _parsed(text)
        ours = any(_is_address(host.name) or host.name.partition(".")[0] in self._machines for host in hosts)
        return self.hosts(text) if ours else None

    def _url(self, text: str) -> str:
        place, slash, path = text.partition("/")
        return self.hosts(place.rpartition("@")[2]) + (self.path(slash + path) if slash else "")


def _passed(text: str, passes: list[_Pass], start: int = 0, end: int | None = None) -> str:
    """Each pass gets only what the earlier ones left, so nothing is replaced twice."""
    end = len(text) if end is None else end
    if not passes or start == end:
        return text[start:end]
    (pattern, replace), pieces = passes[0], []
    for found in pattern.finditer(text, start, end):
        group = "it" if found.groupdict().get("it") else 0
        if (other := replace(found[group])) is not None:
            pieces += [_passed(text, passes[1:], start, found.start(group)), other]
            start = found.end(group)
    return "".join([*pieces, _passed(text, passes[1:], start, end)])


def _any_of(texts: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})"


def _parsed(text: str) -> list[Host]:
    try:
        return parse_hosts([text])
    except UsageError:
        return []


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
