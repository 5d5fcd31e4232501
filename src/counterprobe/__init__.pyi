from . import codes as codes
from . import evidence as evidence
from . import grounding as grounding
from . import stats as stats
from .api import Run as Run
from .api import compare as compare
from .api import run as run
from .auditing import audit as audit
from .errors import InputError as InputError
from .errors import RunError as RunError
from .runs import Finding as Finding

__version__: str
