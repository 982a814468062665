# The Python package: command line, experiments and the library for Python functions.
{
  lib,
  buildPythonPackage,
  setuptools,
  jinja2,
  matplotlib,
  rich,
  tomli-w,
  typer,
}: let
  inherit (lib.importTOML ../pyproject.toml) project;
in
  buildPythonPackage {
    pname = project.name;
    inherit (project) version;
    pyproject = true;

    src = lib.fileset.toSource {
      root = ../.;
      fileset = lib.fileset.unions [../pyproject.toml ../README.md ../LICENSE ../testbed ../experiments];
    };
    build-system = [setuptools];
    dependencies = [jinja2 matplotlib rich tomli-w typer];
    pythonImportsCheck = ["offpath.cli" "offpath.provision.deploy.provisioning" "offpath.function" "offpath_experiments.nadino.fig16"];

    meta = {
      inherit (project) description;
      license = lib.licenses.asl20;
      platforms = lib.platforms.linux;
    };
  }
