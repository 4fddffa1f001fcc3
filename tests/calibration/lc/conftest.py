from tests.support.controllers import connect  # noqa: F401
from tests.support.daq import board  # noqa: F401
from tests.support.plugins import stages  # noqa: F401
