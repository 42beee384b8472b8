from spotsweep_flows.cli import main

main()
