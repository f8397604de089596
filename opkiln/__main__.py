"""`python -m opkiln` is the `opkiln` command."""

from opkiln.cli import main

raise SystemExit(main())
