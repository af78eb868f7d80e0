"""Energy-aware hierarchical learning: devices, edge servers and a cloud."""
