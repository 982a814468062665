from offpath.function import Function, Request, Response


def handle(request: Request) -> Response:
    return Response(f"Hello from {request.http().path}\n")


Function().serve(handle)
