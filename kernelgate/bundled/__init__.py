"""Our own suite, as the wheel ships it. In a checkout, tests/ and tolerances.toml here are links."""
