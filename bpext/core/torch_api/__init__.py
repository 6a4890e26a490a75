"""Every use of undocumented PyTorch, and every difference between its versions from 2.6 on.

Import from here, and not from the modules. A name with an underscore stays among those.
`test/core/test_torch_api.py` pins the behaviour relied on.
"""

from bpext.core.torch_api.dynamo import *
from bpext.core.torch_api.engine import *
from bpext.core.torch_api.fsdp import *
from bpext.core.torch_api.hooks import *
from bpext.core.torch_api.kernels import *
from bpext.core.torch_api.modes import *
from bpext.core.torch_api.modules import *
from bpext.core.torch_api.nodes import *
from bpext.core.torch_api.operators import *
from bpext.core.torch_api.packing import *
from bpext.core.torch_api.regions import *
from bpext.core.torch_api.running import *
from bpext.core.torch_api.saved import *
from bpext.core.torch_api.tensors import *
