"""The spec language: its grammar, its values, and how its patterns meet a model. It imports no torch."""

from shardfx.compiler.spec.matching import match_layouts
from shardfx.compiler.spec.parser import find_errors, load_spec, parse, parse_layout, parse_pattern, read_spec
from shardfx.compiler.spec.patterns import Pattern
from shardfx.compiler.spec.source import Span
from shardfx.compiler.spec.values import (
    Annotation,
    Bucket,
    ExpertMethod,
    Experts,
    Fsdp,
    LayoutSpec,
    MeshSpec,
    Method,
    Microbatches,
    Pad,
    Pipeline,
    Precision,
    Prefetch,
    Spec,
)

__all__ = [
    "Annotation",
    "Bucket",
    "ExpertMethod",
    "Experts",
    "Fsdp",
    "LayoutSpec",
    "MeshSpec",
    "Method",
    "Microbatches",
    "Pad",
    "Pattern",
    "Pipeline",
    "Precision",
    "Prefetch",
    "Span",
    "Spec",
    "find_errors",
    "load_spec",
    "match_layouts",
    "parse",
    "parse_layout",
    "parse_pattern",
    "read_spec",
]
