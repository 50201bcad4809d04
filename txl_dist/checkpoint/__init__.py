"""Checkpoints and exported models.

format, store           the files of one; which of a run's to open
run_dir, run_lock       every write and deletion in a run folder; its lock
checkpointer            saving during training
resume, compatibility   where a start picks a run up; whether the config still suits it
export, importers       models for others, and from them
"""
