import sys

from enginebuild.cli import main

sys.exit(main())
