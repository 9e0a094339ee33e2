"""What every other package shares: results, and the rule that turns scores into a decision."""
