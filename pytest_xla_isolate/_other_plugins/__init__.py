"""What makes other plugins and conftest files work when tests run in processes of their own."""
