"""The search for hacks, the gate, the report and the monitor."""
