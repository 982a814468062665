# The image that the manifests in kubernetes/ run.
{
  dockerTools,
  busybox,
  daemons,
}:
dockerTools.buildLayeredImage {
  name = "localhost/offpath";
  tag = daemons.version;
  contents = [daemons busybox dockerTools.caCertificates];
  config.Env = ["PATH=/bin"];
}
