"""A model over several processes: a scheduler in the leader, and a part of it in every rank."""
