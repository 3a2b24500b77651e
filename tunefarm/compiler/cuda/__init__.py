"""Device code that a board's CUDA driver takes: toolkits, routes and the screen. Nothing here imports TVM."""
