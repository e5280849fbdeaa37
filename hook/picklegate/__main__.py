from picklegate.cli import main

raise SystemExit(main())
