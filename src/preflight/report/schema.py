"""The JSON Schema of a report, which `make schema` saves as docs/report.schema.json."""

import json

import msgspec

from preflight.report.model import Report


def json_schema() -> str:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | msgspec.json.schema(Report), indent=1)


if __name__ == "__main__":
    print(json_schema())
