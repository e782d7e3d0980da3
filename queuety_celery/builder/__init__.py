"""The fluent builder."""

from .workflow import WorkflowBuilder

__all__ = ["WorkflowBuilder"]
