"""From evidence to a champion: the gate, and the report that carries its verdict. No MLflow and no torch."""
