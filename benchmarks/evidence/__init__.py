"""The parts of augment_evidence.py."""
