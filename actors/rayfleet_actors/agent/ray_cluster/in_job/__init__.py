"""What runs in the Python of an action that has `ray`. The agent copies these files there, as a package.

They use the standard library and the action's own Ray alone, and only what Python 3.9 has.

    main      starts the keeper, and returns to the shell once Ray is up, so that the command can begin
    keeper    stays above Ray's processes, and ends them
    starting  runs `ray start`
    provider  runs in Ray's autoscaler, for which each worker is a node
"""
