"""The pages that only admins may open."""
