from txl_dist.cli import main

raise SystemExit(main())
