"""Capture: from an unmodified model and one call of it to one functional graph on full tensors."""

from shardfx.compiler.capture.call import Call, bind
from shardfx.compiler.capture.constraints import constrain
from shardfx.compiler.capture.expansion import expand
from shardfx.compiler.capture.signature import Signature, signature
from shardfx.compiler.capture.tracing import capture

__all__ = ["Call", "Signature", "bind", "capture", "constrain", "expand", "signature"]
