"""What the fork server imports, so that each process forked from it need not."""

import pytest  # noqa: F401

from launcher.compat.startup import start_tensorflow
from launcher.core import console

with console.captured():
    start_tensorflow()
    import launcher.api
    import launcher.cli.main
    import launcher.config.files
    import launcher.engine.train
    import launcher.models.vqvae  # noqa: F401
