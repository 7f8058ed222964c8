from wdsmodule.cli.main import main

raise SystemExit(main())
