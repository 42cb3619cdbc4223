from gpu_spawner.cli import main

main()
