"""Every private torch name that shardfx uses, so that a new torch release breaks one folder at most."""

from shardfx.compiler.versions import require_supported

require_supported("torch")  # first, because another release may lack the names that these import

from shardfx.compiler.torch_private.attention import *
from shardfx.compiler.torch_private.autograd import *
from shardfx.compiler.torch_private.compilers import *
from shardfx.compiler.torch_private.distributed import *
from shardfx.compiler.torch_private.fakes import *
from shardfx.compiler.torch_private.inductor import *
from shardfx.compiler.torch_private.modes import *
from shardfx.compiler.torch_private.modules import *
from shardfx.compiler.torch_private.ops import *
from shardfx.compiler.torch_private.tensors import *
