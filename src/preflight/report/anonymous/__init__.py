"""A report that can be shown to strangers, and that is judged as the real one is.

Every text in the report passes through one filter, so a new field is covered without being named here. A field's name
matters only for learning what to look for: that of `user` is a user, wherever else it then turns up.
"""

import re
from dataclasses import dataclass

import msgspec
from msgspec import structs

from preflight.analysis.findings import Finding
from preflight.report.anonymous.filter import Filter
from preflight.report.anonymous.walk import Place, rewritten
from preflight.report.build import build_report
from preflight.report.model import Report

_HOST = re.compile(r"\.(hosts?|hostname|master|master_addr|address|\w+_(ADDR|HOST|HOSTID|HOSTNAME|COMM_ID))$")
_SWITCH = re.compile(r"^(Plug\.leaf|Topology\.parents|Finding\.switches|BadSwitch\.switch)$")
_USER = re.compile(r"\.(user|username|owner)$")
_SERIAL = re.compile(r"\.(identity|machine|\w*serial\w*)$")
_PATH = re.compile(
    r"\.(\w*paths?|shared|folder|python|file|\w+_(FILE|PATH|DIR))$"
    r"|^(Program\.name|SiteCheck\.run|TempFolder\.(wanted|used))$"
)
_CHOSEN_BY_PEOPLE = re.compile(r"^(GpuProcess|Profile)\.name$|^(Variable|Floor)\.source$|\.(holder|arguments)$")
_PROCESS_IN_XID = re.compile(r"pid=\S+ name=([^,]+)")
_PRODUCT = re.compile(r"^Gpu\.name$|^GpuBus\.unchecked$|\.(driver|model|gpu_model)$")
_DEVICE = re.compile(r"^(Adapter\.name|Plug\.adapter)$|\.interface$")
# These hold no host, even if one is called eth0, ssh or network.
_NEVER_A_HOST = re.compile(
    r"^Variable\.|^(env|suggested_env)\.|\.(name|\w*interfaces?|leaves_by|devices?|driver|transport|launcher|network"
    r"|adapter|\w+_port|backends|troubles|own_errors|disks|site|severity|only|skip|evidence|arguments)$"
)


@dataclass(frozen=True)
class Anonymous:
    report: Report
    judged_alike: bool


def anonymised(report: Report) -> Anonymous:
    texts: dict[tuple[str, Place], None] = {}
    rewritten(report, lambda text, place: texts.setdefault((text, place)) or text)
    replacer = _filter_for(report, list(texts))
    for name in sorted({text for text, place in texts if _SWITCH.search(place)}):  # so that they sort as they did
        replacer.switch(name)
    for text, place in texts:  # what replaces an address or a word depends on all the others, so meet them first
        _replaced(replacer, text, place)
    replacer.settle()
    replacements = {(text, place): _replaced(replacer, text, place) for text, place in texts}
    result = rewritten(report, lambda text, place: replacements[text, place])
    for node in result.nodes.values():
        if node.facts.context and node.facts.context.uid:
            node.facts.context.uid = 1000

    before, after = (build_report(each.job, each.facts, each.started, 0).findings for each in (report, result))
    hosts = dict(zip(report.job.hosts, result.job.hosts, strict=True))
    expected = [_gist(structs.replace(finding, hosts=[hosts[host] for host in finding.hosts])) for finding in before]
    if expected != list(map(_gist, after)):
        return Anonymous(result, judged_alike=False)
    # Only its rule knows whether "node" in a finding is a host, so what this release would say too is said afresh.
    afresh = dict(zip(map(msgspec.json.encode, before), after, strict=True))
    pairs = zip(report.findings, result.findings, strict=True)
    findings = [afresh.get(msgspec.json.encode(saved), filtered) for saved, filtered in pairs]
    return Anonymous(structs.replace(result, findings=findings), judged_alike=True)


def _gist(finding: Finding) -> object:
    return finding.check, finding.status, finding.blame, finding.hosts


def _filter_for(report: Report, texts: list[tuple[str, Place]]) -> Filter:
    def held_by(fields: re.Pattern[str]) -> list[str]:
        return list(dict.fromkeys(text for text, place in texts if fields.search(place)))

    return Filter(
        hosts=[*held_by(_HOST), *report.job.profile.ranges],
        users=held_by(_USER),
        chosen=[*held_by(_CHOSEN_BY_PEOPLE), *(name for text, _ in texts for name in _PROCESS_IN_XID.findall(text))],
        products=held_by(_PRODUCT),
        devices=held_by(_DEVICE),
        site_checks=report.job.profile.site_names,
    )


def _replaced(replacer: Filter, text: str, place: Place) -> str:
    if not text:
        return text
    if _SWITCH.search(place):
        return replacer.switch(text)
    if _USER.search(place):
        return replacer.user(text)
    if _SERIAL.search(place):
        return "/".join(map(replacer.serial, text.split("/")))  # rules compare the parts of an identity
    if _PATH.search(place):
        return replacer.path(text)
    if _HOST.search(place) or place == "Profile.ranges" or (replacer.is_host(text) and not _NEVER_A_HOST.search(place)):
        return replacer.hosts(text)
    return replacer.text(text)
