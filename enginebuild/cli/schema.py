"""`enginebuild schema`. It offers the plain spellings; the spec itself takes more."""

import argparse
import json
from typing import Any

from enginebuild.spec.schema import Document


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no flags."""


def run(args: argparse.Namespace) -> int:
    print(json.dumps(json_schema(), indent=2))
    return 0


def json_schema() -> dict[str, Any]:
    schema = Document.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        section["patternProperties"] = {"^x-": {"description": "Anything: a place for YAML anchors."}}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "enginebuild spec"}
