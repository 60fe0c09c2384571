"""Workers update counters under locks while faults strike; a checker reads their history."""
