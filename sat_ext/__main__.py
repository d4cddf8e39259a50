"""`python -m sat_ext` is `sat-ext`, for launchers such as `torchrun` that want a module."""

from sat_ext.cli import main

raise SystemExit(main())
