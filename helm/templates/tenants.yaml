{{- if .Values.tenants }}
{{- $tenants := deepCopy .Values.tenants }}
{{- /* --set reads 0.5 as text. */}}
{{- range $tenants }}
  {{- if kindIs "string" .weight }}{{ $_ := set . "weight" (float64 .weight) }}{{ end }}
{{- end -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvrelay.metadata" (list . "tenants") | nindent 2 }}
data:
  tenants.yaml: {{ dict "tenants" $tenants | toYaml | b64enc | quote }}
{{- end }}
