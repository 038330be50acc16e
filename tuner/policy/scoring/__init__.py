"""How has each arm fared? These scores are the bandit's rewards."""
