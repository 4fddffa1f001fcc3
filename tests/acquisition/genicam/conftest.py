from tests.support.gentl import camera_rig  # noqa: F401
