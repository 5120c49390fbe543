"""The rewrites, one module a family. The first rule that matches a node wins."""

from enginebuild.surgery.rewrite import Rule

RULES: list[Rule] = []
