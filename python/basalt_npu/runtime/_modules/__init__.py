"""The modules: layers, and the containers that join them."""
