apiVersion: 1

providers:
  - name: offpath
    folder: Offpath
    type: file
    allowUiUpdates: false
    options:
      path: ${OFFPATH_DASHBOARDS}
