"""Write, verify, revise: the loop above every engine."""
