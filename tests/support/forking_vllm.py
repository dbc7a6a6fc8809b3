"""The `vllm` command, for a server that kvfill starts. Its engines need no imports of their own."""

from vllm.entrypoints.cli.main import main

if __name__ == "__main__":
    import tests.support.preload  # noqa: F401

    main()
