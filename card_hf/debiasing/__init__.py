"""An existing reward model: its last layer's input, the correction, the choice of strength and the saved result."""
