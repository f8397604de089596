"""Where it runs: machine facts, toolchains and runners."""
