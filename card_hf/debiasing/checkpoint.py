from card_hf.checkpoints.source_files import SourceFiles  # noqa: F401
