"""Every sentence, table and page that a user reads: the screen, the report and the model card."""
