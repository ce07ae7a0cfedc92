from mqa_server.cli import app

app(prog_name="mqa-server")
