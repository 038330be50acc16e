"""What should be drafted? Each arm has a rule here. `adaptive.py` states the objective."""
