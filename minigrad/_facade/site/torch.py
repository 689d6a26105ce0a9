"""What `import torch` finds while this folder is on the path."""

import importlib.util
import os
import sys

if importlib.util.find_spec("minigrad") is None:  # the parent process had it in its working folder
    sys.path.append(os.path.normpath(os.path.join(__file__, *[os.pardir] * 4)))

from minigrad._facade import modules

modules.install(sys.modules[__name__])
